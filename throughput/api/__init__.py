"""What `import throughput` offers, and what the commands are built on."""
