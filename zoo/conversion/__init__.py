"""Give a trained model another attention design, and keep what it has learned.

Start with `converting`. It initialises each new layer from the old one (`starting`), and then
trains it to imitate that layer (`fitting`).
"""
