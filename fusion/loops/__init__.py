"""Traced loops over steps, and the LSTM with a transform that is made of one."""
