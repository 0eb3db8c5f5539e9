"""How many of the norms in the models of transformers and diffusers are found and fused."""
