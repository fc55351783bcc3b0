from fusedvit.cli import main

main(prog_name="fusedvit")
