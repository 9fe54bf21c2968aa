"""What is asked for each row, and the driver that runs those programs against a model."""
