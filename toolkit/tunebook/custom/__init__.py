"""The job behind `tb.train`: a user's own model, data and loss."""
