"""`zoo fit`: recipes, run folders and signals around the module and Lightning's Trainer."""
