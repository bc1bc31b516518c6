"""`graphmill report`: runs and streams are read into studies, which become a page or TensorBoard's logs."""
