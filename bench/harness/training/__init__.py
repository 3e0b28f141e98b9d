"""Trains real models, through failures and over slow networks."""
