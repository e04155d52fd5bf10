"""Train a variant in Lightning's own Trainer: python examples/lightning_trainer.py [TEXT]"""

import sys

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import zoo

data = zoo.TextData(sys.argv[1:] or "stdlib", seq_len=128, batch_size=8, eval_tokens=8192)
module = zoo.LanguageModel(attention="mla", d_model=64, n_layers=2, optimizer={"lr": 3e-3})
best = ModelCheckpoint(monitor="val/loss")
trainer = L.Trainer(
    max_steps=100,
    val_check_interval=25,
    check_val_every_n_epoch=None,
    gradient_clip_val=1.0,
    callbacks=[best, EarlyStopping("val/loss")],
)
trainer.fit(module, data)
print(trainer.test(zoo.LanguageModel.load_from_checkpoint(best.best_model_path), data))
