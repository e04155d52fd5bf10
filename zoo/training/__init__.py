"""Recipes, run folders, checkpoints and logging around Lightning's Trainer."""
