"""`gpupath serve`: tenants, link health, and a plan for each live job."""
