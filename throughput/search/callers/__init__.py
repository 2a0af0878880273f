"""What users ask for. Each caller makes a trainer and a source, and gives them to the driver."""
