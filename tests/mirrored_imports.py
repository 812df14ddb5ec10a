"""What each of `mirrored.machine`'s processes would otherwise take seconds to import."""

import s3fs  # noqa: F401
import sshfs  # noqa: F401
import torch._dynamo  # noqa: F401  (an optimizer imports it)

import tests.mirrored  # noqa: F401
import tunebook.backends.torch.learner
import tunebook.custom.train  # noqa: F401
