"""The LightningModule, and what it needs of a Trainer. Nothing here knows of recipes or runs."""
