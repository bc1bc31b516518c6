"""`graphmill report`: runs and streams are read into experiments, which become a page or TensorBoard's logs."""
