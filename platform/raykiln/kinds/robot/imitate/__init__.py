"""`robot.imitate`: one expert or a few recordings become many demonstrations, and those a policy."""
