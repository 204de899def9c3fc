"""`dotwise inspect`: what the compiler made of each dot. The program runs in processes of its own.

For each kernel that loads, it runs Triton's front end again to hear what each dot was given, and reads the
instruction from the kernel's IR. That rests on Triton's internals, so its tests run on the oldest and the
newest version.
"""
