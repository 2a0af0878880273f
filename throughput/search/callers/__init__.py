"""What users ask for. Each caller makes a trainer and a source, and gives them to the driver.

A trainer runs one task at a time, a source decides which task is next, and the driver chooses the
processes or threads that the tasks run on.
"""
