"""Cameras, video files and picture folders, as frames."""
