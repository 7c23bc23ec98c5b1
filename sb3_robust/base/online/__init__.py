"""The learn loop of RobustQLearning and RobustTDC, and what lets any algorithm step compiled."""
