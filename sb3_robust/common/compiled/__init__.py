"""The compiled rollout: the environment's table and the update in one loop, with the stepwise result."""
