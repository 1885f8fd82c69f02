# The comparison with MPI is built where there is an MPI; benchmarks/versus_mpi.py drives it.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(versus_mpi versus_mpi.cpp)
  target_link_libraries(versus_mpi PRIVATE instep::instep MPI::MPI_CXX)
  # The local `x += y` is the limit, so it gets the best that this CPU has.
  target_compile_options(versus_mpi PRIVATE -march=native)
endif()
