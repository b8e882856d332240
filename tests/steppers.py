"""A small update stepper, and the weights that it reaches."""

import torch
from pipelines import family_actor, mlp_critic, weights
from torchrl.objectives import SoftUpdate

from torchrl_wpo import WPOLoss
from torchrl_wpo.trainers.steppers.update import UpdateStepper


def stepper(family, device, lr=1e-3, options=None, **switches):
    torch.manual_seed(0)
    loss = WPOLoss(family_actor(family).to(device), mlp_critic().to(device), **(options or {}))
    return UpdateStepper(loss, lr=lr, after_step=[SoftUpdate(loss, tau=0.01).step], **switches)


def trained(update, batches, critics=True):
    """The weights after a whole update on each batch, and then one of the critics alone."""
    with torch._inductor.config.patch(fallback_random=True):
        for seed, batch in enumerate(batches):
            torch.manual_seed(seed)
            update(batch)
            if critics:
                update.critics(batch)
    return weights(update.loss)
