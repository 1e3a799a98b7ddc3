"""HTTP from outside the cluster to a guest's port."""
