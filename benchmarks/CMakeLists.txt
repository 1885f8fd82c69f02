# The comparison with MPI is built where there is an MPI; benchmarks/versus_mpi.py drives it.
function(add_comparison name mpi)
  add_executable(${name} versus_mpi.cpp)
  target_link_libraries(${name} PRIVATE instep::instep ${mpi})
  # The local `x += y` is the limit, so it gets the best that this CPU has.
  target_compile_options(${name} PRIVATE -march=native)
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_comparison(versus_mpi MPI::MPI_CXX)
endif()

set(INSTEP_INTEL_MPI "" CACHE PATH "Where Intel MPI is installed, for a second comparison")
if(INSTEP_INTEL_MPI)
  find_library(intel_mpi mpi PATHS ${INSTEP_INTEL_MPI}/lib NO_DEFAULT_PATH REQUIRED)
  add_comparison(versus_intel_mpi ${intel_mpi})
  target_include_directories(versus_intel_mpi SYSTEM PRIVATE ${INSTEP_INTEL_MPI}/include)
  target_compile_definitions(versus_intel_mpi PRIVATE MPICH_SKIP_MPICXX)
endif()
