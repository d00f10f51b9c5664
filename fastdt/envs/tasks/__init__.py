"""The small tasks that fastdt registers with Gymnasium."""
