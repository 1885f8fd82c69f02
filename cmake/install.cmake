# `cmake --install` gives a package for find_package(instep).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/instep)
install(TARGETS instep EXPORT instep LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/instep DESTINATION include)
install(EXPORT instep NAMESPACE instep:: FILE instepConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(instepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/instepConfigVersion.cmake DESTINATION ${package_folder})
