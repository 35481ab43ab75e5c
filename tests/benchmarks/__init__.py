"""tierlog beside Apache Kafka. Each section is a module whose `run` returns tables."""
