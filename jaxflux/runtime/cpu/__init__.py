"""What only a CPU needs: its cores as devices, the sharing of rows among them, and when that pays."""
