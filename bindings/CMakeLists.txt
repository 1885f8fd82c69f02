# The wheel: the core, its Python module, and the source of the torch adapter, which is compiled on
# the user's machine against the torch that runs there.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# CMake alone misses a pybind11 that a virtual environment borrows from conda's torch.
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_home OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_home})

file(GLOB sources CONFIGURE_DEPENDS python/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE instep_internals)
target_compile_options(_core PRIVATE -O1)  # Only glue; this halves the time to install.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)

install(TARGETS _core instep LIBRARY DESTINATION instep)
install(DIRECTORY torch/ DESTINATION instep/_adapter_source FILES_MATCHING PATTERN "*.?pp")
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/instep DESTINATION instep/_adapter_source)
install(FILES ${PROJECT_SOURCE_DIR}/python/_instep_autoload.py DESTINATION .)
