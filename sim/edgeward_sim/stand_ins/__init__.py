"""Files with the structure of AMD's and no logic or machine code in them, for simulated boards."""
