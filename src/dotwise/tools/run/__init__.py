"""`dotwise run`: an unchanged program under the drop-in, and what became of its products."""
