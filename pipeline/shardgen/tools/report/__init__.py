"""`shardgen report`: one self-contained page about a job."""
