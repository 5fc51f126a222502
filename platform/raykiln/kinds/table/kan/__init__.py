"""`table.kan`: MetaKAN (Zhao, Shu, Meng and Xu, 2025)."""
