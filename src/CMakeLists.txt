add_library(instep SHARED)
add_library(instep::instep ALIAS instep)
target_compile_features(instep PUBLIC cxx_std_20)
target_include_directories(instep PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(instep PRIVATE Threads::Threads)
target_link_options(instep PRIVATE LINKER:-Bsymbolic-functions)

# A layer is a folder. Its include path holds links to itself and to the layers below it and to
# nothing else, so an include in the wrong direction does not compile.
function(add_layer name below)
  set(view ${CMAKE_CURRENT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${name} ${view}/${name} SYMBOLIC)
  add_library(instep_${name}_headers INTERFACE)
  target_include_directories(instep_${name}_headers INTERFACE ${view} ${PROJECT_SOURCE_DIR}/include)
  if(below)
    target_link_libraries(instep_${name}_headers INTERFACE instep_${below}_headers)
  endif()

  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "loops.cpp$")
  add_library(instep_${name} OBJECT ${sources})
  target_link_libraries(instep_${name} PRIVATE instep_${name}_headers)
  # One translation unit a layer, since most of a file's time goes into the standard headers.
  set_target_properties(instep_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # No fused multiply-add, so that every CPU computes the same bits.
  target_compile_options(instep_${name} PRIVATE -ffp-contract=off)
  target_sources(instep PRIVATE $<TARGET_OBJECTS:instep_${name}>)
endfunction()

set(below "")
foreach(layer os kernels call diagnosis monitor host cluster group bootstrap membership guard
              coordination rows data training active federated)
  add_layer(${layer} "${below}")
  set(below ${layer})
endforeach()

function(add_instruction_set name)
  file(GLOB sources CONFIGURE_DEPENDS kernels/*loops.cpp)
  add_library(instep_${name} OBJECT ${sources})
  target_link_libraries(instep_${name} PRIVATE instep_kernels_headers)
  target_compile_definitions(instep_${name} PRIVATE INSTEP_ISA=${name} INSTEP_ISA_NAME="${name}")
  target_compile_options(instep_${name} PRIVATE -ffp-contract=off -fno-trapping-math ${ARGN})
  target_sources(instep PRIVATE $<TARGET_OBJECTS:instep_${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
endif()

# For the bindings and the tests, which see every layer.
add_library(instep_internals INTERFACE)
target_link_libraries(instep_internals INTERFACE instep instep_federated_headers Threads::Threads)
