"""Engine processes, which run the engines of a scheduler that has several workers.

The scheduler's main process admits and routes each request. An engine process then writes the
client's messages itself, and the main process only forwards them.
"""
