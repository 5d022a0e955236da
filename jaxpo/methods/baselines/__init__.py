"""The established methods. They use only public names, so any of them can be copied and changed."""
