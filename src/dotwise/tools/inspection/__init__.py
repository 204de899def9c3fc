"""`dotwise inspect`: what the compiler made of each dot. The program runs in processes of its own."""
