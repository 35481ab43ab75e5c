"""tierlog against other people's clients and against Apache Kafka's own tools."""
