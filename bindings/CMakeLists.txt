# The wheel: the core, its Python module, and the source of the torch adapter. If it is built beside
# a torch, it carries that torch's adapter too. Any other torch gets one compiled on first use.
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

# An editable install is repeated often, so it uses the cache.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(bool(u.find_spec('torch')))"
  OUTPUT_VARIABLE has_torch OUTPUT_STRIP_TRAILING_WHITESPACE)
if(has_torch AND SKBUILD_STATE STREQUAL "wheel")
  # Without autoloading, torch does not start an instep that is installed already.
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND \"${CMAKE_COMMAND}\" -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0
      \"${Python_EXECUTABLE}\" \"${PROJECT_SOURCE_DIR}/python/instep/_torch/toolchain.py\"
      \"\${CMAKE_INSTALL_PREFIX}/instep\" \"${CMAKE_CXX_COMPILER}\")")
endif()
