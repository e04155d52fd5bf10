"""What the zoo keeps on disk, in today's terms whichever release wrote it."""
