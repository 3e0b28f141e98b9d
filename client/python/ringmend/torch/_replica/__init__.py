"""Replica, DiLoCo and survive: training in which each rank or failure domain has the model."""
