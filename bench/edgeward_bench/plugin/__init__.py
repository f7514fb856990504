"""The pytest plugin. pytest loads `hooks` in every project, so that imports the rest only when a test asks."""
