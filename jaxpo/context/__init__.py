"""What a method for language models works with: the model, the rows and the settings, behind `ctx`."""
