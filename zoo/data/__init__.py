"""Turn the user's files into batches of tokens. Start with `datamodule`.

`prepare` tokenises a corpus once: `sources` finds its files, `formats` reads their documents,
`splits` holds some out, and `encode` writes the ids in the format of `store`. `windows` then cuts
those ids into batches. `probes` makes synthetic batches instead.
"""
