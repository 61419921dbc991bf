"""The reference split model, and the comparison of guards behind `labelguard evaluate`."""
