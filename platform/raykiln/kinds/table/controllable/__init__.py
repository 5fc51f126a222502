"""`table.controllable`: one model for every balance of its errors."""
