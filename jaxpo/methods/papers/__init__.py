"""Recent papers, each in a file or a folder. They use only public names, as a user's own method does."""
