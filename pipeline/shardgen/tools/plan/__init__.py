"""`shardgen plan`."""
