"""Each sample's worst mix of transforms."""
