"""Sends the same requests to Apache Kafka and to tierlog, and compares the whole answers.

A scenario is a function that talks to one `Side`. It runs once against each server, and asserts
nothing: Kafka's answers are the expectation. `answers` says what is arbitrary in them, and
`allowances` where tierlog differs on purpose.
"""
