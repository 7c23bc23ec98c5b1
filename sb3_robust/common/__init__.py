"""What the algorithms and the planner share. Internal: nothing here is part of the public interface."""
