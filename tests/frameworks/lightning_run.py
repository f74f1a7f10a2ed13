"""A Lightning run that records what it sees, on one rank or on several."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from training_parts import loss_of, make_model, summary, weights

EPOCHS = 3


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()
        self.seen = []
        self.validated = []

    def training_step(self, batch):
        self.seen.append([self.current_epoch, summary(batch)])
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        self.validated += summary(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class KeepLoaderState(lightning.Callback):
    """The callback of docs/training.md."""

    def __init__(self, loader):
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict


def fit(loader, folder, resume=None, validation=None, callbacks=(), **options):
    """Train. An unbroken run saves `step-N.ckpt` after each step, and `epoch-N.ckpt`."""
    saving = {
        "dirpath": folder,
        "save_top_k": 0 if resume else -1,
        "auto_insert_metric_name": False,
    }
    checkpoints = [
        ModelCheckpoint(filename="step-{step}", every_n_train_steps=1, **saving),
        ModelCheckpoint(filename="epoch-{epoch}", **saving),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[*callbacks, *checkpoints],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
        **options,
    )
    module = Recorder()
    if validation is None:
        module.validation_step = None
    with loader:
        trainer.fit(module, loader, validation, ckpt_path=resume and folder / f"{resume}.ckpt")
    return {"seen": module.seen, "weights": weights(module), "validated": module.validated}
