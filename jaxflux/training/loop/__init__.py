"""The compiled loop, the decisions that it makes after each epoch, and the records that it keeps."""
