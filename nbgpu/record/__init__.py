"""One run makes one recording: its waits and clock, the code that ran, and the events."""
