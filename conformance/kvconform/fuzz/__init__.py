"""Random walks, which the same checks judge as every case, and the shrinking of their failures."""
